"""The control loop: desired and observed state go into `reconcile`, which gives the actions to take."""
