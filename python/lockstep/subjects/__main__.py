"""`python -m lockstep.subjects NAME` serves one of the built-in subjects."""

import os
import sys

NAMES = ("deepspeed", "fsdp2", "ddp")


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in NAMES:
        sys.exit(f"usage: python -m lockstep.subjects {'|'.join(NAMES)}")
    # PyTorch reads these when it is imported. A process with threads could not fork its ranks.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    from lockstep.subjects import server

    server.run(sys.argv[1])


if __name__ == "__main__":
    main()
