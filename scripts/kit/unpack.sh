#!/bin/sh
# The start of muond-kit.run. It unpacks the archive that follows into ./muond-kit, unless that is
# there, and runs it. `sh muond-kit.run --help` lists the commands.
set -e
stamp=$(cksum <"$0")
if [ "$(cat muond-kit/.stamp 2>/dev/null)" != "$stamp" ]; then
  # Only a folder that an earlier kit made is replaced.
  if [ -f muond-kit/.stamp ]; then rm -r muond-kit; fi
  mkdir muond-kit && touch muond-kit/.stamp
  last=$(grep -a -n -m 1 '^exec bash' "$0" | cut -d : -f 1)
  tail -n "+$((last + 1))" "$0" | tar -xz -C muond-kit
  echo "$stamp" >muond-kit/.stamp
fi
exec bash muond-kit/source/scripts/kit/run.sh "$@"
