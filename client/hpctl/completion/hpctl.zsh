#compdef hpctl
_hpctl() {
    local -a answer
    answer=("${(@f)$(command hpctl __complete zsh "${words[1,CURRENT]}" 2>/dev/null)}")
    if [[ ${answer[1]-} == files ]]; then
        compset -P '--*='
        _files
    elif (( $#answer > 1 )); then
        shift answer
        _describe -V hpctl answer
    fi
}
if [[ ${funcstack[1]-} == _hpctl ]]; then  # loaded from a file on fpath
    _hpctl "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
    compdef _hpctl hpctl
fi
