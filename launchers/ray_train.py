"""The entry point of a Ray job. It takes the arguments of `unbroken ray`.

ray job submit --working-dir . --runtime-env launchers/runtime_env.yaml -- \
    python launchers/ray_train.py configs/pretrain.yaml run_dir=s3://bucket/run --workers 8:32 --gpu
"""

import sys

from unbroken.cli import main

if __name__ == "__main__":
    main(["ray", *sys.argv[1:]])
