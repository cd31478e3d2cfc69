"""python train.py configs/quickstart.yaml [key=value ...]"""

from mamba_rt.cli.train import main

if __name__ == "__main__":
    main()
