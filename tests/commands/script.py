"""A command that knows nothing of Perdure. It runs the Python code in its first argument."""

import os
import random
import sys
import time
import zlib

from wit_world import exports


class Run(exports.Run):
    def run(self):
        exec(sys.argv[1], {"os": os, "random": random, "sys": sys, "time": time, "zlib": zlib})
