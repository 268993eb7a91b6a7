"""`python -m crossrank.compat.deep_ep --path`"""

import argparse
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m crossrank.compat.deep_ep")
    meaning = "print a folder that, first on PYTHONPATH, makes `import deep_ep` crossrank's"
    parser.add_argument("--path", action="store_true", required=True, help=meaning)
    parser.parse_args()
    print(Path(__file__).resolve().with_name("_path"))
