"""The loop is in another module."""

import parts
import solver

parts.seed()
trainer = solver.Trainer(parts.ddp(parts.Net()), parts.loader(parts.STEPS_PER_EPOCH // parts.RANKS))
trainer.fit()
parts.finish(trainer.model)
