import pytest

import t5x_lite
from t5x_lite.text.options import OptionTable


@pytest.mark.parametrize("num_inputs", [1, 2, None])
def test_a_list_of_labels_is_not_taken_for_one_constraint_for_each_input(num_inputs):
    with pytest.raises(t5x_lite.Error, match="wrap it in Choices"):
        OptionTable({"constraint": ["yes", "no"]}, num_inputs)
