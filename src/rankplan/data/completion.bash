# Completion of rankplan for bash 4 or later: eval "$(rankplan completion bash)"
_rankplan() {
  local kind rest path
  COMPREPLY=()
  while IFS=$'\t' read -r kind rest; do
    case $kind in
      plain)
        COMPREPLY+=("$2$rest")
        if [[ $rest == *= ]]; then compopt -o nospace; fi
        ;;
      dir) compopt -o dirnames ;;
      file)
        # Bash offers files by itself only where there is nothing else.
        compopt -o default
        ((${#COMPREPLY[@]})) || continue
        while IFS= read -r path; do
          COMPREPLY+=("$path")
          compopt -o filenames
        done < <(compgen -f -- "$2")
        ;;
    esac
  done < <("${1/#\~/$HOME}" completion bash --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -F _rankplan rankplan
