# @package optimizer
# optimizer=short/diloco: rounds that suit a run of a few dozen updates.
defaults:
  - /optimizer/diloco@_here_
  - _self_

period: 10
