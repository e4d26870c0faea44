_muonctl() {
  mapfile -t COMPREPLY < <(muonctl __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
  if [[ ${COMPREPLY[0]:-} == *[.=] ]]; then compopt -o nospace; fi
}
complete -o default -F _muonctl muonctl
