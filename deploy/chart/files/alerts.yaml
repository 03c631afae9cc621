# Prometheus rules. templates/monitoring.yaml wraps them for the Prometheus Operator; any Prometheus can load this file.
groups:
  - name: palisade
    rules:
      - alert: PalisadeNoController
        expr: absent(palisade_ready{component="controller"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Palisade controller can reach Ceph, so no volume attaches or fails over.
          description: Run "palisade doctor", and see the controllers' logs.

      - alert: PalisadeFenceUnconfirmed
        expr: >-
          sum(rate(palisade_rpc_duration_seconds_count{method="ControllerUnpublishVolume", code!="OK"}[5m])) > 0
          or sum(rate(palisade_failovers_total{outcome="fence_failed"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A volume cannot be taken from its node, so no other node gets it.
          description: '"palisade status" shows it as FenceUnconfirmed, and "palisade release" says why.'

      - alert: PalisadeNodeSilent
        expr: min by (node) (palisade_node_heartbeat_age_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} sends no heartbeat to Ceph.
          description: See its plugin's log. If it is gone for good, run "palisade forget {{ $labels.node }}".

      - alert: PalisadeForeignClient
        expr: sum(rate(palisade_refusals_total{user="foreign"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A client that is not Palisade's keeps a volume from being attached or deleted.
          description: '"palisade status" shows the volume as ForeignClient, and "palisade who" names the client.'

      - alert: PalisadeVolumeContended
        expr: sum(rate(palisade_refusals_total{user="holder"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pod has long been waiting for a volume that another one holds.
          description: '"kubectl get events -A --field-selector reason=Refused" names the volume and its holder.'

      - alert: PalisadeCallsFailing
        expr: >-
          sum by (method, code) (rate(palisade_rpc_duration_seconds_count{code=~"Unauthenticated|Internal|Unavailable|PermissionDenied|ResourceExhausted"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.method }} keeps failing with {{ $labels.code }}.'
          description: Look up the message of the driver's "call failed" log lines in the runbook.

      - alert: PalisadeFencesSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(palisade_fence_duration_seconds_bucket[30m]))) > 10
        labels: {severity: warning}
        annotations:
          summary: Fences take more than 10 s, and each failover waits for one.
          description: Ceph's monitors or OSDs are slow. See "ceph status".

      - alert: PalisadeFailedOver
        expr: sum(increase(palisade_failovers_total{outcome="pod_moved"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: Pods were moved off a failed node.
          description: '"palisade fences" says which node, and why.'

      - alert: PalisadePoolFilling
        expr: >-
          max by (ceph_cluster, pool) (palisade_pool_available_bytes
          <= 0.2 * (palisade_pool_stored_bytes + palisade_pool_available_bytes))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is 80% full, with {{ $value | humanize1024 }}B free.
          description: Add disks, or delete volumes and snapshots. "palisade status" shows what each volume uses.

      - alert: PalisadePoolAlmostFull
        expr: >-
          max by (ceph_cluster, pool) (palisade_pool_available_bytes
          <= 0.05 * (palisade_pool_stored_bytes + palisade_pool_available_bytes))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value | humanize1024 }}B free. Once it is full, all its volumes' writes wait.
          description: Add disks, or delete volumes and snapshots. "palisade status" shows what each volume uses.

      - alert: PalisadePoolOvercommitted
        expr: >-
          max by (ceph_cluster, pool) (palisade_pool_claimed_bytes
          / (palisade_pool_stored_bytes + palisade_pool_available_bytes)) > 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The volumes in pool {{ $labels.pool }} add up to {{ $value | printf "%.0f" }} times what it can hold.
          description: Add disks before they fill up. A ResourceQuota on requests.storage limits what a namespace can claim.

      - alert: PalisadeCephDegraded
        expr: max(palisade_ceph_degraded) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The lab Ceph lacks a daemon or a copy, so another failure may stop its volumes.
          description: '"palisade ceph status" names the node, and shows how far recovery has come.'

      - alert: PalisadeCephNearlyFull
        expr: max(palisade_ceph_nearly_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A disk of the lab Ceph is nearly full. Once it is full, all writes wait.
          description: Add a disk to lab.nodes, or delete volumes and snapshots. See "palisade ceph status".

      - alert: PalisadeSnapshotScheduleFailing
        expr: max(palisade_snapshot_schedules{state="failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The snapshot schedules of {{ $value }} claims fail.
          description: Their Events, SnapshotScheduleFailed and BadAnnotation, say why.
