"""SGLang imports its compiled kernels by name even where it will not call them."""

from tests.support.absent import fill_with_absent_names

fill_with_absent_names(__name__)
