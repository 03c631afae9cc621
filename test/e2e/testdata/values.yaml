# What the simulated machines need. Everything else is the chart's default.
imagePullPolicy: Never
domainLabels: [topology.kubernetes.io/zone, kubernetes.io/hostname]
controller:
  # Off node-1, which runs the lab Ceph and so cannot be the node that dies.
  nodeSelector: {e2e/controller: "true"}
node:
  # They share one kernel, and so one boot id and one set of modules.
  extraArgs: [--boot-id-file=/var/lib/kubelet/boot_id]
  modulesDir: ""
  mounter: fuse
