_hpctl() {
    local answer
    mapfile -t answer < <(command hpctl __complete bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
    COMPREPLY=("${answer[@]:1}")
    if [[ ${answer[0]-} == files ]]; then
        compopt -o default
    fi
}
complete -F _hpctl hpctl
