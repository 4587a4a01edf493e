import runpy
from pathlib import Path

import pytest

PRINTED = {
    "parquet_files": "Trained on 1000 of 1600 rows.\n",
    "hugging_face_images": "Trained on 40 of 100 images.\n",
    "webdataset_shards": "Trained on 40 of 100 samples.\n",
    "datapipe": "Trained on 40 of 100 lines.\n",
}


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_trains_on_each_distinct_record(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == PRINTED[name]
