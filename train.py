"""python train.py configs/quickstart.yaml [key=value ...]"""

from mamba_rt.cli import entry

if __name__ == "__main__":
    entry.train()
