"""The public functions, their validation, and the operators behind them."""
