package provision

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A lane is a pool as one clusterID and namespace reach it, so that one which is down holds up no other.
	maxJobsInLane = 4
	// maxJobs leaves most of the client's sessions to callers.
	maxJobs        = 64
	pollInterval   = 2 * time.Second
	pollTimeout    = 20 * time.Second
	longestGiveWay = 3 * time.Second
	firstRetry     = time.Second
	lastRetry      = time.Minute
	// Whatever a waiting volume waits for schedules it again. This is in case that was done by hand.
	lookAgainAfter = 10 * time.Minute
	// Nothing tells a volume that a mapping of its former clone has ended.
	formerClonePoll = 5 * time.Second
)

func enqueue(s *ceph.Session, id volume.ID) error {
	return state.Work.Put(s, id.String(), state.Job{Token: volume.NewToken()})
}

// schedule has a volume tended in the background, by this controller or by the next.
func (p *Provisioner) schedule(v *state.Volume) error {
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
	// advanced is when all of this token's work was last done.
	advanced time.Time
}

func (last attempt) next(job state.Row[state.Job]) attempt {
	try := attempt{key: job.Key, token: job.Value.Token, running: true, backoff: last.backoff}
	if try.token == last.token {
		try.advanced = last.advanced
	}
	return try
}

// lane is the jobs of one pool.
type lane struct {
	waiting []state.Row[state.Job]
	running int
}

type lanes map[volume.Place]*lane

func (l lanes) of(key string) *lane {
	id, _ := volume.ParseID(key) // tend reports a bad one
	if l[id.Place] == nil {
		l[id.Place] = &lane{}
	}
	return l[id.Place]
}

func (l lanes) refill(jobs []state.Row[state.Job]) {
	for _, lane := range l {
		lane.waiting = nil
	}
	for _, job := range jobs {
		lane := l.of(job.Key)
		lane.waiting = append(lane.waiting, job)
	}
}

// Run tends the volumes in the work table until ctx ends.
func (p *Provisioner) Run(ctx context.Context) {
	attempts, pools, finished := map[string]attempt{}, lanes{}, make(chan attempt)
	go p.keepSweepingClaims(ctx)
	var listed time.Time
	for waiting, running := 0, 0; ; {
		if waiting == 0 || time.Since(listed) >= pollInterval {
			p.giveWay()
			pools.refill(p.dueJobs(ctx, attempts))
			listed = time.Now()
		}
		waiting = 0
		for _, lane := range pools {
			for ; len(lane.waiting) > 0 && lane.running < maxJobsInLane && running < maxJobs; lane.waiting = lane.waiting[1:] {
				job := lane.waiting[0]
				try := attempts[job.Key].next(job)
				attempts[job.Key] = try
				lane.running++
				running++
				go func() {
					select {
					case finished <- p.work(ctx, job, try):
					case <-ctx.Done():
					}
				}()
			}
			waiting += len(lane.waiting)
		}
		select {
		case <-ctx.Done():
			return
		case try := <-finished:
			attempts[try.key] = try
			pools.of(try.key).running--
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

func (p *Provisioner) dueJobs(ctx context.Context, attempts map[string]attempt) (due []state.Row[state.Job]) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	jobs, err := ceph.Run(ctx, p.client, nil, func(s *ceph.Session) ([]state.Row[state.Job], error) { return state.Work.List(s, "", "", 0) })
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
func (p *Provisioner) work(ctx context.Context, job state.Row[state.Job], try attempt) attempt {
	polling := time.Since(try.advanced) < lastRetry
	wait, err := ceph.Run(ctx, p.client, nil, func(s *ceph.Session) (time.Duration, error) {
		wait, err := p.tend(s, job.Key, polling)
		if err == nil && wait == 0 {
			err = state.Work.Drop(s, job)
		}
		return wait, err
	})
	switch {
	case errors.Is(err, errOtherWorker):
		wait, try.backoff = briefWork, 0
	case err == nil:
		if try.backoff = 0; !polling {
			try.advanced = time.Now()
		}
	case ctx.Err() == nil:
		try.backoff = min(max(2*try.backoff, firstRetry), lastRetry)
		// Jitter keeps two controllers from getting in each other's way again.
		wait = try.backoff/2 + rand.N(try.backoff/2)
		slog.Warn("background work failed", "volume", job.Key, "error", err, "retryIn", wait.Round(time.Millisecond))
	}
	try.running, try.due = false, time.Now().Add(wait)
	return try
}

// tend does all that can be done for a volume now. It returns when to look again, or 0 if nothing is left.
// A mapping of a former clone can last for months, so with polling it looks no further while there is one.
func (p *Provisioner) tend(s *ceph.Session, key string, polling bool) (time.Duration, error) {
	id, err := volume.ParseID(key)
	if err != nil {
		return 0, err
	}
	v, rec, err := load(s, id)
	if rec == nil {
		return 0, err
	}
	awaitsMapping, err := p.releaseFormerClones(v)
	if err != nil || awaitsMapping && polling {
		return formerClonePoll, err
	}
	wait, err := p.advance(v, rec)
	if awaitsMapping && err == nil {
		wait = formerClonePoll
	}
	return wait, err
}

// advance sweeps, flattens and purges, and returns what tend does.
func (p *Provisioner) advance(v *state.Volume, rec *record.Record) (time.Duration, error) {
	swept, err := p.sweepSnapshots(v, rec)
	var flattenErr error
	if rec.Flatten {
		flattenErr = p.asOnlyWorker(v, p.flatten)
	}
	// A flatten that has filled its pool must not hold up the purge that makes room.
	if err == nil && rec.Phase != record.Ready {
		var gone bool
		if gone, err = p.reap(v, rec); gone {
			return 0, err
		}
	}
	switch err = errors.Join(err, flattenErr); {
	case err != nil || rec.Phase == record.Ready && swept:
		return 0, err
	case rec.Phase == record.Ready:
		return lookAgainAfter, nil
	}
	if wait := retained(rec); wait > 0 {
		return min(wait, lookAgainAfter), nil
	}
	if len(rec.Snapshots) == 0 {
		return lastRetry, nil // it may be kept for something that is undone by hand
	}
	return lookAgainAfter, nil
}
