"""Fingerprints of `tf.data` pipelines."""

import pytest
import tensorflow as tf

import core
from core.data.fingerprints import fingerprint_split


@pytest.mark.parametrize("item_count", [1, 3])
def test_pipeline_fingerprint_depends_on_string_constants_and_file_sizes(tmp_path, item_count):
    def hash_dataset(dataset):
        return fingerprint_split(core.Data(dataset.map(tf.strings.length).batch(2), batched=True).train)

    def hash_files(directory_name, last_content):
        (tmp_path / directory_name).mkdir()
        paths = [tmp_path / directory_name / f"{index}.txt" for index in range(item_count)]
        for path in paths:
            path.write_text(last_content if path == paths[-1] else "a\n")
        return hash_dataset(tf.data.TextLineDataset(paths))

    def hash_strings(last_string):
        return hash_dataset(tf.data.Dataset.from_tensor_slices(["a", "b", last_string][-item_count:]))

    assert hash_files("original", "b\n") == hash_files("moved", "b\n") != hash_files("longer", "b\nc\n")
    assert hash_strings("c") == hash_strings("c") != hash_strings("d")
