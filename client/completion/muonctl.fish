function __muonctl_complete
    set -l typed (commandline -ct)
    muonctl __complete (commandline -opc)[2..] "$typed" 2>/dev/null | string match -r '.+'
    or __fish_complete_path "$typed"
end
complete -c muonctl -f -a '(__muonctl_complete)'
