"""`python -m rankplan`."""

from rankplan.cli.main import main

if __name__ == "__main__":
    main(prog_name="rankplan")
