#!/bin/sh
# Audit with one Slurm task for each GPU. After a time limit or a failure, submit it again.
#
#     sbatch scripts/audit_slurm.sh photos audit --model timm:resnet50.tv_in1k
#
# The first two arguments are the images and the output folder; the rest go to `baylime explain`.
#SBATCH --job-name=baylime
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue

images=$1 out=$2
shift 2
# A task that met a bad image exits with 1, which must not end the others.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    baylime explain "$images" --out "$out" "$@"
status=$?
baylime report "$out" && exit "$status"
