# Completion of rankplan for zsh, after compinit: eval "$(rankplan completion zsh)"
_rankplan() {
  local kind word about line="${words[1,CURRENT-1]} ${(q)${(Q)PREFIX}}"
  local -a names keys paths
  while IFS=$'\t' read -r kind word about; do
    case $kind:$word in
      plain:*=) keys+=("$word") ;;
      plain:*) names+=("$word${about:+:$about}") ;;
      dir:*) paths=(-/) ;;
      file:*) paths=(-f) ;;
    esac
  done < <(${(Q)~words[1]} completion zsh --line "$line" 2>/dev/null)
  (($#keys)) && compadd -S '' -a keys
  (($#names)) && _describe rankplan names
  if (($#paths)); then
    compset -P 1 '--*='
    _files $paths
  fi
  ((compstate[nmatches]))
}
compdef _rankplan rankplan
