"""`export`: a measurement's rows as one file."""

import io
from pathlib import Path
from typing import Any

from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.layout import StudyPaths, write_whole
from lawful_prereg.store.spreadsheet import to_csv
from lawful_prereg.workflow.folders import output_path
from lawful_prereg.workflow.tables import rows_of


def export(paths: StudyPaths, measurement: str, file: Path, force: bool) -> dict[str, Any]:
    if (kind := file.suffix.lower()) not in (".csv", ".parquet"):
        raise InvalidInput(f"{file.name}: the name must end in .csv or .parquet")
    frame, buffer = rows_of(paths, measurement), io.BytesIO()
    if kind == ".parquet":
        frame.write_parquet(buffer)
    elif vectors := [name for name, held in frame.schema.items() if held.is_nested()]:
        raise InvalidInput(f"{vectors[0]} holds arrays, which CSV cannot; name a .parquet file")
    write_whole(output_path(paths.root, file), buffer.getvalue() or to_csv(frame))
    return {"file": str(file), "rows": len(frame), "columns": frame.columns}
