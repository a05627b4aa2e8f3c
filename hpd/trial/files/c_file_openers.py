"""Lists the functions of common libraries that open a path from C, bypassing the wrappers."""

from __future__ import annotations

_POLARS = ("parquet", "csv", "ipc", "ndjson")
_WITH_MERGES = ("ByteLevelBPE", "CharBPE", "SentencePieceBPE")
#: For each module: a function, the position and name of its path, and the mode in which it opens
#: that. An empty mode stands for the function's next argument, and `folder` for one that it fills.
FUNCTIONS: dict[str, list[tuple[str, int, str, str]]] = {
    "torch.serialization": [("load", 0, "f", "r")],
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "", "w"),
        ("_C.PyTorchFileReader.__init__", 1, "", "r"),
        ("_C.ScriptModule.save", 1, "filename", "w"),
        ("_C.import_ir_module", 1, "", "r"),
    ],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [("Tokenizer.save", 1, "path", "w"), ("Tokenizer.from_file", 0, "path", "r")],
    "tokenizers.implementations": [
        *((f"{x}Tokenizer.__init__", 1, "vocab", "r") for x in (*_WITH_MERGES, "BertWordPiece")),
        *((f"{x}Tokenizer.__init__", 2, "merges", "r") for x in _WITH_MERGES),
        *((f"{x}Tokenizer.from_file", 0, "vocab_filename", "r") for x in _WITH_MERGES),
        *((f"{x}Tokenizer.from_file", 1, "merges_filename", "r") for x in _WITH_MERGES),
        ("BertWordPieceTokenizer.from_file", 0, "vocab", "r"),
    ],
    "sentencepiece": [
        ("SentencePieceProcessor.LoadFromFile", 1, "filename", "r"),
        ("SentencePieceProcessor.load_from_file", 1, "filename", "r"),
    ],
    "h5py._hl.files": [("File.__init__", 1, "name", "")],
    "sqlite3": [("connect", 0, "database", "a"), ("dbapi2.connect", 0, "database", "a")],
    "pyarrow": [("memory_map", 0, "path", ""), ("OSFile", 0, "path", "")],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", "w"),
        ("ParquetFile.__init__", 1, "source", "r"),
        ("read_table", 0, "source", "r"),
        ("ParquetDataset.__init__", 1, "path_or_paths", "r"),
    ],
    "pyarrow.dataset": [("write_dataset", 1, "base_dir", "folder"), ("dataset", 0, "source", "r")],
    "pyarrow.feather": [("write_feather", 1, "dest", "w"), ("read_table", 0, "source", "r")],
    "pyarrow.csv": [("write_csv", 1, "output_file", "w"), ("read_csv", 0, "input_file", "r")],
    "polars": [
        *((f"DataFrame.write_{x}", 1, "file", "w") for x in _POLARS),
        *((f"LazyFrame.sink_{x}", 1, "path", "w") for x in _POLARS),
        *((f"{verb}_{x}", 0, "source", "r") for x in _POLARS for verb in ("read", "scan")),
    ],
    "xgboost.core": [
        ("Booster.save_model", 1, "fname", "w"),
        ("Booster.load_model", 1, "fname", "r"),
        ("DMatrix.save_binary", 1, "fname", "w"),
        ("DMatrix.__init__", 1, "data", "r"),
    ],
    "lightgbm.basic": [
        ("Booster.save_model", 1, "filename", "w"),
        ("Booster.__init__", 3, "model_file", "r"),
        ("Dataset.save_binary", 1, "filename", "w"),
        ("Dataset.__init__", 1, "data", "r"),
    ],
    "catboost.core": [
        ("CatBoost.save_model", 1, "fname", "w"),
        ("CatBoost.load_model", 1, "fname", "r"),
    ],
    "onnxruntime": [("InferenceSession.__init__", 1, "path_or_bytes", "r")],
    "faiss": [("write_index", 1, "", "w"), ("read_index", 0, "", "r")],
    "cv2": [
        ("imwrite", 0, "filename", "w"),
        ("imread", 0, "filename", "r"),
        ("VideoWriter", 0, "filename", "w"),
        ("VideoCapture", 0, "filename", "r"),
    ],
}
