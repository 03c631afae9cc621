# k3s. Untested: these values render, but have not run on it.
node:
  # Some releases use /var/lib/rancher/k3s/agent/kubelet: see which of the two holds a folder named pods.
  kubeletDir: /var/lib/kubelet
storageClasses:
  # local-path is the default class already.
  default: false
