# The program that this "builds" remembers the options of the build. PYTHON names the interpreter.
set -e
mkdir -p output/bin
printf '#!/bin/sh\nexec "$PYTHON" -S tools/library/scripts/mstuner.py %s "$@"\n' "$*" > output/bin/mstuner_catlass
chmod +x output/bin/mstuner_catlass
