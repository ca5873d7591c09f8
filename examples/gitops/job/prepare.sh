#!/bin/sh
seq 100 >data.txt
