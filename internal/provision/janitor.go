package provision

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	maxJobs        = 4
	pollInterval   = 2 * time.Second
	pollTimeout    = 20 * time.Second
	longestGiveWay = 3 * time.Second
	firstRetry     = time.Second
	lastRetry      = time.Minute
	// Whatever a waiting volume waits for schedules it again. This is in case that was done by hand.
	lookAgainAfter = 10 * time.Minute
)

func enqueue(s *ceph.Session, id volume.ID) error {
	return store.Work.Put(s, id.String(), store.Job{Token: volume.NewToken()})
}

// schedule has a volume tended in the background, by this controller or by the next.
func (p *Provisioner) schedule(v *store.Volume) error {
	defer p.nudge()
	return enqueue(v.Session, v.ID)
}

func (p *Provisioner) nudge() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// attempt is what this controller remembers of a job.
type attempt struct {
	key, token string
	running    bool
	backoff    time.Duration
	due        time.Time
}

// Run tends the volumes in the work table until ctx ends.
func (p *Provisioner) Run(ctx context.Context) {
	attempts, finished, running := map[string]attempt{}, make(chan attempt, maxJobs), 0
	go p.keepSweepingClaims(ctx)
	var queue []store.Row[store.Job]
	for {
		if len(queue) == 0 {
			p.giveWay()
			queue = p.dueJobs(ctx, attempts)
		}
		for ; len(queue) > 0 && running < maxJobs; queue = queue[1:] {
			job := queue[0]
			try := attempt{key: job.Key, token: job.Value.Token, running: true, backoff: attempts[job.Key].backoff}
			attempts[job.Key] = try
			running++
			go func() { finished <- p.work(ctx, job, try) }()
		}
		select {
		case <-ctx.Done():
			return
		case try := <-finished:
			attempts[try.key] = try
			running--
		case <-p.wake:
		case <-time.After(pollInterval):
		}
	}
}

// giveWay waits a while for a burst of deletes to end, as reclaiming their space would slow them.
func (p *Provisioner) giveWay() {
	for deadline := time.Now().Add(longestGiveWay); p.deleting.Load() > 0 && time.Now().Before(deadline); {
		time.Sleep(longestGiveWay / 100)
	}
}

func (p *Provisioner) dueJobs(ctx context.Context, attempts map[string]attempt) (due []store.Row[store.Job]) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	jobs, err := ceph.Run(ctx, p.client, nil, func(s *ceph.Session) ([]store.Row[store.Job], error) { return store.Work.List(s, "", "", 0) })
	if err != nil {
		slog.Debug("could not list the background work", "error", err)
		return nil
	}
	listed := make(map[string]bool, len(jobs))
	for _, job := range jobs {
		listed[job.Key] = true
		if last := attempts[job.Key]; !last.running && (last.token != job.Value.Token || time.Now().After(last.due)) {
			due = append(due, job)
		}
	}
	maps.DeleteFunc(attempts, func(key string, last attempt) bool { return !listed[key] && !last.running })
	return due
}

// work tends one volume, and returns when to try again if its job is still listed then.
func (p *Provisioner) work(ctx context.Context, job store.Row[store.Job], try attempt) attempt {
	wait, err := ceph.Run(ctx, p.client, nil, func(s *ceph.Session) (time.Duration, error) {
		wait, err := p.tend(s, job.Key)
		if err == nil && wait == 0 {
			err = store.Work.Drop(s, job)
		}
		return wait, err
	})
	if err == nil {
		try.backoff = 0
	} else if ctx.Err() == nil {
		try.backoff = min(max(2*try.backoff, firstRetry), lastRetry)
		// Jitter keeps two controllers from getting in each other's way again.
		wait = try.backoff/2 + rand.N(try.backoff/2)
		slog.Warn("background work failed", "volume", job.Key, "error", err, "retryIn", wait.Round(time.Millisecond))
	}
	try.running, try.due = false, time.Now().Add(wait)
	return try
}

// tend does all that can be done for a volume now. It returns when to look again, or 0 if nothing is left.
func (p *Provisioner) tend(s *ceph.Session, key string) (time.Duration, error) {
	id, err := volume.ParseID(key)
	if err != nil {
		return 0, err
	}
	v, record, err := load(s, id)
	if record == nil {
		return 0, err
	}
	swept, err := p.sweepSnapshots(v, record)
	if record.Flatten {
		err = errors.Join(err, p.flatten(v, record))
	}
	switch {
	case err != nil || record.Phase == fence.Ready && swept:
		return 0, err
	case record.Phase == fence.Ready:
		return lookAgainAfter, nil
	}
	if gone, err := p.reap(v, record); errors.Is(err, errOtherPurger) {
		return briefPurge, nil
	} else if gone || err != nil {
		return 0, unlessNotFound(err)
	}
	if wait := retained(record); wait > 0 {
		return min(wait, lookAgainAfter), nil
	}
	return lookAgainAfter, nil
}
