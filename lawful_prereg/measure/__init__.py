"""The kinds of measurement. `registry` lists them, and `tasks` runs and replays their tables."""
