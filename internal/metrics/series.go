package metrics

import "github.com/prometheus/client_golang/prometheus"

// series is a metric whose values are read at each scrape.
type series struct {
	description *prometheus.Desc
	kind        prometheus.ValueType
}

func gauge(name, help string, labels ...string) series {
	return series{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue}
}

func counter(name, help string, labels ...string) series {
	return series{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue}
}

// send drops a sample whose labels are not UTF-8, as that would fail the whole scrape.
func (s series) send(samples chan<- prometheus.Metric, value float64, labels ...string) {
	if sample, err := prometheus.NewConstMetric(s.description, s.kind, value, labels...); err == nil {
		samples <- sample
	}
}

// atScrape describes no series in advance. Prometheus' own CollectorFunc would collect once to find them.
type atScrape func(chan<- prometheus.Metric)

func (atScrape) Describe(chan<- *prometheus.Desc)           {}
func (f atScrape) Collect(samples chan<- prometheus.Metric) { f(samples) }

func (m *Metrics) collect(f atScrape) { m.registry.MustRegister(f) }
