package bundled

import "slices"

func find[T any](items []T, match func(T) bool) (found T, _ bool) {
	i := slices.IndexFunc(items, match)
	if i < 0 {
		return found, false
	}
	return items[i], true
}

func filter[T any](items []T, wanted func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !wanted(item) })
}

func all[T any](items []T, test func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !test(item) })
}
