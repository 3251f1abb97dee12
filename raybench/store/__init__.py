"""The Parquet store: its layout, its one writer and its readers."""
