from torch_dedup.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
