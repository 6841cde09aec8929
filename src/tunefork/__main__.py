import sys

from tunefork._cli import run

if __name__ == "__main__":
    sys.exit(run())
