"""Readers that give random access to the rows of JSON, CSV and Parquet files and of Hugging Face datasets.

Opening a file only indexes where each row is. A row is parsed when it is asked for.
"""
