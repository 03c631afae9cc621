# OpenShift. Untested: these values render, but have not run on it.
rbac:
  openshift: true
node:
  selinux: true
controller:
  # The restricted SecurityContextConstraints assign the user.
  podSecurityContext:
    runAsUser: null
    runAsGroup: null
