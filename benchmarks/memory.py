"""Peak memory of `lawful run` as the number of steered rows grows."""

import json
import os
import sys
import tempfile

from timing import header, row

from lawful_prereg import Workspace


def main() -> None:
    header("Rows", "Peak memory, MiB")
    for count in (39, 399):
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace.init(folder)
            workspace.new("heat", "heat")
            path = workspace.root / "manifests/heat.directions.json"
            directions = json.loads(path.read_text())
            directions["items"][1]["count"] = count
            path.write_text(json.dumps(directions))
            rows = workspace.freeze("heat")["measurements"]["steering"]["rows"]
            command = [sys.executable, "-m", "lawful_prereg", "-C", folder, "run", "heat"]
            quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
            usage = os.wait4(
                os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
            )[2]
            assert workspace.status("heat")["studies"][0]["state"] == "sealed"
            row(f"{rows:,}", f"{usage.ru_maxrss >> 10:,}")


if __name__ == "__main__":
    main()
