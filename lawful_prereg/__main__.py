from lawful_prereg.cli import main

main(prog_name="lawful")
