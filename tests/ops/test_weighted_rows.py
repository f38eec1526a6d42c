import pytest
import torch

from frcnn.ops.weighted_rows import weighted_rows


@pytest.mark.parametrize("mode", ["eager", "is_compiling", "is_exporting"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 1e-2)])
def test_every_form_equals_a_matrix_product(mode, dtype, tolerance, monkeypatch):
    if mode != "eager":
        monkeypatch.setattr(torch.compiler, mode, lambda: True)
    torch.manual_seed(0)
    rows = torch.rand(12, 20).to(dtype).requires_grad_()
    # Thousands of taps share each row, which a half-precision sum would lose. Two are never read.
    index = torch.randint(1, 11, (2000, 16), dtype=torch.int32)
    weights = torch.rand(2000, 16, dtype=torch.promote_types(dtype, torch.float32))
    matrix = torch.zeros(2000, 12).double().scatter_add(1, index.long(), weights.double())

    sums = weighted_rows(rows, index, weights)
    assert sums.dtype == dtype
    torch.testing.assert_close(sums.double(), matrix @ rows.double(), rtol=tolerance, atol=0)
    if mode != "is_exporting":
        gradient = torch.rand_like(sums)
        sums.backward(gradient)
        expected = matrix.T @ gradient.double()
        torch.testing.assert_close(rows.grad.double(), expected, rtol=tolerance, atol=0)
