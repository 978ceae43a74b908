#!/bin/bash
# with_gym.sh COMMAND...: run a command beside the real NeMo Gym, in a namespace that has nothing but loopback.
#   GYM_PYTHON  Python 3.13.14 or newer, to install Gym with the first time
#   GYM_VENV    where Gym is installed
#   GYM_CONFIG  Gym's servers
set -euo pipefail
here=$(dirname "$(realpath "$0")")
export GYM_VENV=${GYM_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/burnish/nemo-gym-0.7.0}

if [ -z "${GYM_WORK:-}" ]; then
    if [ ! -x "$GYM_VENV/bin/gym" ]; then
        "${GYM_PYTHON:-python3.13}" -m venv "$GYM_VENV"
        "$GYM_VENV/bin/pip" install --quiet --no-compile nemo-gym==0.7.0 ray==2.61.0
    fi
    work=$(mktemp -d /tmp/gym.XXXX)  # short, for Ray's sockets
    trap 'rm -rf "$work"' EXIT
    [ "$(id -u)" = 0 ] || user=--map-root-user
    # With process ids of its own, the namespace takes Gym and Ray with it when the command ends.
    GYM_WORK=$work unshare ${user:-} --net --pid --fork --kill-child --mount-proc "$here/with_gym.sh" "$@"
    exit
fi

[ $$ = 1 ] || { echo "Unset GYM_WORK: this script sets it for itself." >&2; exit 1; }
ip link set lo up
export GYM_KEY=${GYM_KEY:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')}
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false
GYM_PACKAGES=$(echo "$GYM_VENV"/lib/python3*/site-packages)
export GYM_PACKAGES

# Gym would download an environment for each server. They all get its own instead.
for server in "$GYM_PACKAGES"/{resources_servers,responses_api_agents,responses_api_models,environment_servers}/*/; do
    folder=$GYM_WORK/venvs/${server#"$GYM_PACKAGES"/}
    mkdir -p "$folder" && ln -s "$GYM_VENV" "$folder.venv"
done
config=$(realpath "${GYM_CONFIG:-$here/gym.yaml}")
(cd "$GYM_WORK" && PYTHONDONTWRITEBYTECODE= exec "$GYM_VENV/bin/python" "$here/start.py" "+config_paths=[$config]" \
    +skip_venv_if_present=true "+uv_venv_dir=$GYM_WORK/venvs") >"$GYM_WORK/log" 2>&1 &
gym=$!

until grep -q "servers ready! Polling" "$GYM_WORK/log"; do
    kill -0 $gym 2>/dev/null || { tail -n 40 "$GYM_WORK/log" >&2; exit 1; }
    sleep 1
done
"$@" || { status=$?; echo "The end of Gym's log:" >&2; tail -n 20 "$GYM_WORK/log" >&2; exit $status; }
