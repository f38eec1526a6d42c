"""Every setting, as frozen, typed sections. Defaults live here; `configs/` overrides them."""
