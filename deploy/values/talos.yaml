# Talos. Untested: these values render, but have not run on it.
# Label the namespace pod-security.kubernetes.io/enforce=privileged first.
node:
  # The rbd driver is part of Talos's kernel.
  modulesDir: ""
