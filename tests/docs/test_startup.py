import subprocess
import sys

COMMAND = """
import atexit, gc, sys
from w2t_cli.main import main

usual, walked = gc.get_threshold(), []
gc.callbacks.append(lambda phase, info: info["generation"] == 2 and walked.append(len(gc.get_objects())))
atexit.register(lambda: print(gc.get_threshold() == usual, max(walked, default=0) / gc.get_freeze_count()))
main()
"""


def test_a_command_never_collects_the_libraries_and_ends_with_the_usual_collector(planted, planted_model):
    bag = planted.dataset.root / "bags/P0001.safetensors"
    line = [sys.executable, "-c", COMMAND, "ask", planted_model, bag, "What is the marker?"]
    *answer, last = subprocess.run(line, capture_output=True, text=True, check=True).stdout.splitlines()
    is_usual, share_walked = last.split()
    assert "Positive" in answer[1] and is_usual == "True" and float(share_walked) < 0.2
