_muonctl() {
  # Not COMP_WORDS, which is also cut at each "=".
  local line=${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  if [[ $line == *' ' ]]; then words+=(''); fi
  mapfile -t COMPREPLY < <(muonctl __complete "${words[@]:1}" 2>/dev/null)
  if [[ ${COMPREPLY[0]:-} == *[.=/] ]]; then compopt -o nospace; fi
  if [[ ${words[-1]} == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#*=}"); fi
}
complete -o default -F _muonctl muonctl
