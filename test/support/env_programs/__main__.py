import argparse

from support.env_programs import generate

parser = argparse.ArgumentParser(description="Print the source of a random env.")
parser.add_argument("seed", type=int)
print(generate(parser.parse_args().seed).source)
