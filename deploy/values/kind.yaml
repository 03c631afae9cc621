# kind. Untested: these values render, but have not run on it.
lab:
  enabled: true
controller:
  # Two replicas need two nodes.
  replicas: 1
node:
  # kind's nodes are containers, from whose network namespace the kernel's rbd driver does not work.
  mounter: fuse
storageClasses:
  # standard is the default class already.
  default: false
