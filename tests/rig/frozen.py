"""The last import of a fork server, or each child's first collection would copy all the others."""

import gc

gc.freeze()
