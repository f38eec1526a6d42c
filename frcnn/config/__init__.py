"""Every setting, as frozen and typed sections. The defaults live here; `configs/` overrides them."""
