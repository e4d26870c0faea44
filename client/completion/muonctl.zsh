#compdef muonctl
_muonctl() {
  local -a found
  found=(${(f)"$(muonctl __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if [[ $found[1] == *[.=/] ]]; then
    compadd -Q -S '' -a found
  else
    compadd -a found || _files
  fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
if [[ $funcstack[1] == _muonctl ]]; then _muonctl; else compdef _muonctl muonctl; fi
