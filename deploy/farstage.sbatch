#!/usr/bin/env bash
# One stage on each node. Arguments go to `farstage serve`:
#   FARSTAGE_API_KEY=… sbatch --nodes 4 --gpus-per-node 8 deploy/farstage.sbatch --model zai-org/GLM-4.7 --host 0.0.0.0
#SBATCH --job-name farstage
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem 0
set -u

# A job dies whole when one of its hosts does, so it is started again here.
for attempt in 1 2 3 4 5; do
  # --insecure, because JAX's own ports take no key: keep them on the cluster's private network.
  srun --kill-on-bad-exit farstage serve --distributed --insecure "$@" && exit
  echo "attempt $attempt failed" >&2
  sleep 5
done
exit 1
