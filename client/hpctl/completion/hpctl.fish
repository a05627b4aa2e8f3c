function __hpctl_complete
    set -l answer (command hpctl __complete fish (commandline -cp | string collect) 2>/dev/null)
    if test "$answer[1]" = files
        complete --do-complete "__hpctl_any_file "(commandline -ct)
    else if set -q answer[2]
        printf '%s\n' $answer[2..-1]
    end
end
complete --command hpctl --erase
complete --command hpctl --no-files --keep-order --arguments '(__hpctl_complete)'
