#!/bin/sh
# Audit on every GPU of a machine. The arguments are those of `baylime explain`:
#
#     scripts/audit_torchrun.sh photos --model timm:resnet50.tv_in1k --out audit
#
# For several machines that share a file system, run it on each, from the same folder:
#
#     NODES=2 NODE=0 HEAD=first-machine scripts/audit_torchrun.sh photos --out audit
#
# PROCESSES sets the number on each machine, which is needed where there is no GPU.
exec torchrun --nproc-per-node "${PROCESSES:-gpu}" --nnodes "${NODES:-1}" --node-rank "${NODE:-0}" \
    --master-addr "${HEAD:-127.0.0.1}" --master-port "${PORT:-29500}" \
    -m baylime_torch explain "$@"
