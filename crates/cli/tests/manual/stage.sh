# What an example may take for granted: a pool of simulated GPUs, and the reader's own files. An example follows this
# script, in a home folder of its own, and fails at the first command that does.
set -euo pipefail

# The reader's program, under each name that examples give it. It checks a result from the GPU.
mkdir -p bin .config/fish/completions
for name in bin/{python,python3,torchrun,jupyter} solver train render; do
  printf '#!/bin/sh\n[ "$("%s" check | xargs)" = "ok ok" ]\n' "$PUPPET" >$name
  chmod +x $name
done
real_python=$(command -v python3)
PATH=$PWD/bin:$(dirname "$OUTBOARD"):$PATH
printf 'a\nb\n' >inputs.txt
printf 'rate,seed,data\n0.1,1,a.txt\n0.01,2,b.txt\n' >runs.csv
printf 'name,memory\ndora,1G\nemil,\n' >people.csv
printf '__global__ void idle() {}\nint main() { idle<<<1, 1>>>(); }\n' | tee solver.cu >train.cu

# Servers get simulated GPUs and go to the background. The reader's pool follows the newest.
serve() {
  command outboard stop >/dev/null 2>&1 || true
  rm -rf .config/outboard
  [[ $* == *--simulate* ]] || set -- "$@" --simulate 2
  [[ $* == *--listen* ]] || set -- "$@" --listen 127.0.0.1:0
  [[ $* == *--detach* ]] || set -- "$@" --detach
  command outboard serve "$@"
  command outboard token create reader --operator --replace >address.txt
  command outboard join - <address.txt
}

# Each command finds what it is about.
outboard() {
  case "$*" in
    serve | serve\ *) shift; serve "$@"; return ;;
    token\ create*) command outboard "$@" >address.txt; return ;;
    token\ update* | token\ revoke*) command outboard token create "$3" --replace ;;
    pool\ restore*) command outboard pool backup "$3" ;;
    jobs\ wait* | jobs\ cancel*) [ -n "$(first_row jobs)" ] || command outboard map --detach -- ./solver ::: a b ;;
    jobs*) command outboard map -- ./solver ::: a b ;;
    *--python\ .venv*) [ -d .venv ] || "$real_python" -m venv --without-pip .venv ;;
  esac >/dev/null
  command outboard "$@"
}

first_row() { command outboard "$1" | awk 'NR == 2 { print $1 }'; }

# Prints the HOST:PORT of a member that has joined the pool, and has stopped.
a_member() {
  command outboard serve --state-dir member --join "$(command outboard pool invite)" --simulate 1 \
    --listen 127.0.0.1:0 --detach >/dev/null
  command outboard stop --state-dir member >/dev/null
  command outboard pool members | awk 'NR == 3 { print $1 }'
}

a_session() {
  command outboard run -- "$PUPPET" < <(exec sleep 20) >/dev/null 2>&1 &
  until first_row ps | grep .; do sleep 0.05; done
}

serve >/dev/null
